/* Prints the tokens that an exported model's program makes of each text. A byte
 * 255 ends one. */
#include "tokenizer.h"

int main(void) {
  growing text = {0};
  for (int c; (c = getchar()) != EOF;) {
    append(&text, (span){&(char){(char)c}, c != 255});
    if (c != 255)
      continue;
    token_list tokens = {resized(NULL, text.size, sizeof(uint32_t)), 0,
                         text.size};
    encode((span){text.bytes, text.size}, NULL, &tokens);
    for (size_t i = 0; i < tokens.count; i++)
      printf("%u ", (unsigned)tokens.ids[i]);
    printf("\n");
    free(tokens.ids), text.size = 0;
  }
  free(text.bytes);
  return 0;
}

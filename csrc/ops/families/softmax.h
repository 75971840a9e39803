/* The exponential for the softmax of attention and of sampling. A distance below the top score
 * counts halvings, in steps of 2^-12. Its top four fraction bits pick a linear piece of 2^-x, and
 * the other eight go along it. */
enum { HALVING_BITS = 12 };

#ifndef RULES
static const uint32_t HALVING_STARTS[16] = {
    16776704, 16065427, 15384305, 14732061, 14107470, 13509360, 12936607, 12388138,
    11862921, 11359972, 10878347, 10417140, 9975488,  9552560,  9147563,  8759736};
static const uint32_t HALVING_SLOPES[16] = {2778, 2661, 2548, 2440, 2336, 2237, 2142, 2052,
                                            1965, 1881, 1802, 1725, 1652, 1582, 1515, 1451};

/* The specification's power(d), which is yet to be shifted down by the whole halvings. */
INLINE words power_at(ints distance) {
  const ints piece = distance >> 8;
  return (words)(pick((const uint8_t *)HALVING_STARTS, piece) -
                 pick((const uint8_t *)HALVING_SLOPES, piece) * (distance & 255));
}
#endif

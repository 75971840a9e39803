# Three tasks for lm-evaluation-harness, one for each kind of request. Run them from this folder.
group: capitals
task:
  - &choose
    task: capitals_choose
    dataset_path: json
    dataset_kwargs: {data_files: capitals.jsonl}
    test_split: train
    fewshot_split: train
    output_type: multiple_choice
    doc_to_text: "What is the capital of {{country}}?"
    doc_to_choice: cities
    doc_to_target: "{{cities.index(capital)}}"
    metric_list: [{metric: acc}]
  - <<: *choose
    task: capitals_write
    output_type: generate_until
    doc_to_choice: null
    doc_to_target: capital
    generation_kwargs: {until: ["\n", "."], max_gen_toks: 12}
    filter_list: [{name: last_word, filter: [{function: regex, regex_pattern: '(\w+)\W*$'}, {function: take_first}]}]
    metric_list: [{metric: exact_match}]
  - <<: *choose
    task: capitals_read
    output_type: loglikelihood_rolling
    num_fewshot: 0
    doc_to_text: ""
    doc_to_choice: null
    doc_to_target: "The capital of {{country}} is {{capital}}."
    metric_list: [{metric: bits_per_byte}]

task: generate
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{choices[answer]}}"
num_fewshot: 2
generation_kwargs: {until: ["\n", "Question:"], do_sample: false, max_gen_toks: 16}
filter_list:
  - name: stripped
    filter: [{function: remove_whitespace}, {function: take_first}]
metric_list: [{metric: exact_match}]

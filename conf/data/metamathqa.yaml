# 395,000 rewritten GSM8K and MATH problems (Yu et al., 2023), tested on GSM8K. scorer=none skips that.
path: meta-math/MetaMathQA
test_path: openai/gsm8k
test_config: main
template: "Question: {prompt}\nAnswer: "

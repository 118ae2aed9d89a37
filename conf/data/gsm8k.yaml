# Grade-school word problems (Cobbe et al., 2021). scorer=none skips the test set.
path: openai/gsm8k
config: main
test_split: test
template: "Question: {prompt}\nAnswer: "

# Grade-school word problems (Cobbe et al., 2021). Its test split stays unseen.
path: openai/gsm8k
config: main
template: "Question: {question}\nAnswer: "
completion: answer

# 395,000 rewritten GSM8K and MATH problems (Yu et al., 2023).
path: meta-math/MetaMathQA
template: "Question: {query}\nAnswer: "
completion: response

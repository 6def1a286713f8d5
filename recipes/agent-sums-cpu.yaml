# The quick start's task, through an agent that calls the policy with OpenAI's client.
defaults: quickstart.yaml
agent: {name: examples/sums_agent.py:run}
reward: null
cluster: {agents_per_node: 32}
data: {max_prompt_tokens: 96}

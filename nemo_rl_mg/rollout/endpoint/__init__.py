"""The HTTP endpoint at which agents call the policy, in the forms of OpenAI's and Anthropic's APIs."""

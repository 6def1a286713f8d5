"""An environment that gives the policy a calculator. The recipe's reward scores its last reply."""

import ast
import operator

from nemo_rl_mg import Feedback

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets, such as 2 * (3 + 4).
    """
    try:
        return f"{value_of(ast.parse(expression[:1000].strip(), mode='eval').body):.12g}"
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError) as error:
        return f"Error: {error}"


def value_of(node):
    """The policy's text is read, and never run."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
            return OPERATIONS[type(operation)](value_of(left), value_of(right))
    raise ValueError("only numbers with + - * / and brackets")


class Calculator:
    tools = [calculate]

    def reset(self, row, messages):
        return messages

    def step(self, reply):
        """A reply without a call gets no messages, which ends the episode."""
        results = [
            calculate(str(call.arguments.get("expression"))) if call.name == "calculate" else "Error: no such tool"
            for call in reply.tool_calls
        ]
        return Feedback([{"role": "tool", "content": result} for result in results])

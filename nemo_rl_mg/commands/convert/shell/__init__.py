"""Follows a launch script to the commands that it would run, without running any.

scanner      a position in the text
parser       reads statements
words        reads the words within them
nodes        the tree that those give
interpreter  follows the tree
expansion    from words to text
conditions   tests and arithmetic
"""

from nemo_rl_mg.commands.convert.shell.interpreter import commands_of

__all__ = ["commands_of"]

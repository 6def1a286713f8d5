"""`plan`: a recipe's memory as a table, and the changes that would make it fit."""

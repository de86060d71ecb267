"""Any grouped model: the engines for independent rows score the rows at given values of the group variables."""

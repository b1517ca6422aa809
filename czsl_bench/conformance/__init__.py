"""The `check` command, which tests whether a method follows the rules of the harness."""

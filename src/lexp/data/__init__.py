"""Read, recognise and tokenise examples, and cut them into steps."""

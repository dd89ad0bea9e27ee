"""One family of causes a file. A cause takes an `Inquiry`, claims lost time from it, and yields `Claim`s."""

"""What a loop loses at each step. Each module tallies one kind of loss, in bounded memory."""

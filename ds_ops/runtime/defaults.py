"""What speculation assumes where a call does not say. The command line reads this, so it imports nothing."""

DRAFTS = 5  # the tokens that are drafted in a round, and so those of a block when a drafter is trained
LONGEST_MATCH = 2  # the run of tokens that prompt lookup searches for

"""What speculation assumes where a call does not say. The command line reads this, so it imports nothing."""

DRAFTS = 5  # the tokens of a block when a drafter is trained, and of a round that must repeat
USUAL_DRAFTS = 7  # at most, unless a call says; with the last token, they fill the quickest projection kernel
LONGEST_MATCH = 128  # of prompt lookup: longer runs count as equal, which bounds its time on text that repeats

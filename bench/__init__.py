"""`attnmask bench`: attnmask against every installed peer, each checked before it is timed."""

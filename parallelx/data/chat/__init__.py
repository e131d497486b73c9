"""Conversations: from a row's messages, through a chat template, to checked targets."""

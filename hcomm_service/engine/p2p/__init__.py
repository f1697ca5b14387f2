"""Point-to-point sends and receives.

`request` describes one send or receive, `progress` decides which thread moves the messages, and `transfer_lane` gives
them a Python interface with futures. A client with a separate daemon uses these three too, over its link to that
daemon. The rest is the daemon's: `matching` pairs messages with receives, `channel` speaks the eager and rendezvous
protocols with one peer, `exchange` holds the channels, `transfer_recorder` keeps the latest transfers, and `mailbox`
adds reports and errors. lists.pxd has the linked lists that they all use. Of hcomm_service, this package may import
only `algorithms`, `links` and the rest of `engine`.
"""

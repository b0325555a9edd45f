"""What the hosts are pinned to. A client on any system can import this."""

UV = "0.13.15"

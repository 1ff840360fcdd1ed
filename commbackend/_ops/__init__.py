"""What each op is: its checks, its primitive, and what it leaves when it is switched off."""

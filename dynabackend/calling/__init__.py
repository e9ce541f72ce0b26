"""Wraps compiled graphs so that calls behave as eager ones do, to any order of derivative."""

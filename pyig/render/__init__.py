"""Graphs and paths as pictures. Nothing here computes, and nothing else imports it before a picture is wanted."""

"""The explorer: one HTML file that holds its numbers and pictures, and the script that draws them."""

"""What git needs in order to work in a sandbox, and what must be kept from it there."""

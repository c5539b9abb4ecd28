"""The limits of the Globus Compute service, and the sizes that follow from them."""

#: The service admits this many requests from one client in any `WINDOW` seconds. The pauses between
#: requests are fractions of the window, so tests shorten them all by shortening it.
REQUESTS = 20
WINDOW = 10.0
#: So many of those requests are kept for polls, which a queue of submits would otherwise starve.
RESERVED_FOR_POLLS = 5
#: The windows for which the service keeps a result, and so for which an outage is waited out.
LONGEST_OUTAGE = 180

#: The body of a submit may have 10,000,000 bytes. The rest is for what surrounds the tasks.
SUBMIT_BYTES = 9_950_000
#: A result may have this many characters.
RESULT_BYTES = 10 * 2**20

#: Base64 makes these a third larger.
PIECE_BYTES_OUT = 7_350_000
PIECE_BYTES_BACK = 7_800_000

#: A poll brings every finished result whole, so this bounds the controller's memory.
POLL_BYTES = 7 * RESULT_BYTES
POLL_TASKS = 1_000

#: Seconds that a task waits for a piece, which another worker may still be writing.
PIECE_PATIENCE = 10.0
#: How often a damaged or missing piece travels before its task fails.
TRANSFER_TRIES = 3


def in_base64(size: int) -> int:
    return 4 * ((size + 2) // 3)

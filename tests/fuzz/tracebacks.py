"""What was logged with a traceback, which no input should cause."""

import logging


def tracebacks(records):
    blamed = [record for record in records if record.exc_info and not of_an_earlier_test(record)]
    return [logging.Formatter().format(record) for record in blamed]


def of_an_earlier_test(record):
    """gRPC has one completion queue for a process, so the end of a call can outlive its loop.

    The next loop that uses gRPC then logs that. The product's processes keep one loop for life.
    """
    return (
        record.name == "asyncio"
        and "PollerCompletionQueue._handle_events" in record.getMessage()
        and str(record.exc_info[1]) == "Event loop is closed"
    )

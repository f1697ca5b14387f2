"""A rank of a `Job`: it calls what the driver sends, until the driver hangs up."""

import sys
from multiprocessing.connection import Client

import hcomm  # noqa: F401 (importing is no part of any measurement)

if __name__ == "__main__":
    with Client(sys.argv[1]) as driver:
        while True:
            try:
                function, args = driver.recv()
            except EOFError:
                break
            driver.send(function(*args))

"""A network that a test controls: ranks listen on 127.0.0.1, and advertise the same ports of a relay on 127.0.0.2."""

import asyncio
import contextlib
import random
import threading

import psutil

from harness.cluster import TOKEN

HOST = "127.0.0.2"
_READ_BYTES = 1 << 16


class Relay:
    """With `piece_bytes_max`, it passes traffic on in pieces of random sizes up to that."""

    def __init__(self, piece_bytes_max=None):
        self.carried_bytes = 0
        self.recordings = None  # Make it a list to get the bytes of each direction of each connection.
        self._piece_bytes_max = piece_bytes_max
        self._random = random.Random(0)
        self._servers = []
        self._connections = {}  # Each task, with the ports of its dialler and of its listener.
        self._is_affected = lambda ports: False
        self._refusing = False
        self._flowing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def forward(self, port):
        self._servers.append(self._call(asyncio.start_server(self._carry, HOST, port)))

    def stall(self, is_affected):
        """Holds back the traffic of each connection, old or new, whose ports satisfy `is_affected`."""
        self._call(self._disturb(is_affected, refusing=False))

    def cut(self, is_affected):
        """Closes each such connection."""
        self._call(self._disturb(is_affected, refusing=True))

    def cut_and_stall(self):
        """Closes every connection, and holds back the traffic of new ones."""

        async def both():
            await self._disturb(lambda ports: True, refusing=True)
            await self._disturb(lambda ports: True, refusing=False)

        self._call(both())

    def open_connections(self):
        """The ports of each, as `stall` and `cut` are given them."""
        return set(self._connections.copy().values())

    def heal(self):
        self._loop.call_soon_threadsafe(self._flowing.set)

    def close(self):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _disturb(self, is_affected, *, refusing):
        self._is_affected, self._refusing = is_affected, refusing
        self._flowing.clear()
        for task, ports in self._connections.items():
            if refusing and is_affected(ports):
                task.cancel()

    async def _close(self):
        for server in self._servers:
            server.close()
        await self._disturb(lambda ports: True, refusing=True)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _carry(self, reader, writer):
        ports = frozenset(writer.get_extra_info(end)[1] for end in ("peername", "sockname"))
        self._connections[asyncio.current_task()] = ports
        with contextlib.ExitStack() as held, contextlib.suppress(OSError, asyncio.CancelledError):
            held.callback(self._connections.pop, asyncio.current_task())
            held.callback(writer.close)
            if isinstance(self._is_affected, Touching) and not self._is_affected(ports):
                await asyncio.to_thread(self._is_affected.look)
            if self._refusing and self._is_affected(ports):
                return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", writer.get_extra_info("sockname")[1])
            held.callback(far_writer.close)
            await asyncio.gather(self._pump(reader, far_writer, ports), self._pump(far_reader, writer, ports))

    async def _pump(self, reader, writer, ports):
        recording = bytearray()
        if self.recordings is not None:
            self.recordings.append(recording)
        with contextlib.suppress(OSError):
            while True:
                piece_bytes = self._random.randint(1, self._piece_bytes_max) if self._piece_bytes_max else _READ_BYTES
                piece = await reader.read(piece_bytes)
                if self._is_affected(ports):
                    await self._flowing.wait()
                if not piece:
                    break
                if self.recordings is not None:
                    recording += piece
                writer.write(piece)
                self.carried_bytes += len(piece)
                await writer.drain()
                await asyncio.sleep(0)
        with contextlib.suppress(OSError):
            writer.write_eof()


class Touching:
    """For `stall` and `cut`: the connections to and from one process."""

    def __init__(self, pid):
        self._process = psutil.Process(pid)
        self._listening, self._dialled = set(), set()
        self.look()

    def look(self):
        """Takes seconds on a machine with many sockets, so the relay's own thread must not do it."""
        for each in self._process.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN:
                self._listening.add(each.laddr.port)
            elif each.raddr and each.raddr.ip.endswith(HOST):
                self._dialled.add(frozenset((each.laddr.port, each.raddr.port)))

    def __call__(self, ports):
        return ports in self._dialled or not self._listening.isdisjoint(ports)


def start_behind(relay, cluster, function, setup, *args, rank_config=None, **config):
    """The job also has `data_ports`."""
    extras, rank_config, daemons, data_ports = rank_config or {}, {}, {}, set()
    for rank in range(setup.size):
        listen, data = cluster.free_address(), cluster.free_address()
        port, data_port = (int(address.rpartition(":")[2]) for address in (listen, data))
        relay.forward(port)
        relay.forward(data_port)
        data_ports.add(data_port)
        if setup.hosting_of(rank) == "embedded":
            rank_config[rank] = {"listen": listen, "data_port": data_port, "advertise": HOST, **extras.get(rank, {})}
        else:
            flags = ["--listen", listen, "--data-port", data_port, "--advertise", HOST]
            flags += ["--tls", config["tls"]] if config.get("tls") else []
            daemons[rank] = cluster.daemon(*flags, env={"HCOMM_TOKEN": TOKEN})
    for rank, daemon in daemons.items():
        rank_config[rank] = {"daemon": daemon.address("remote"), "token": TOKEN}
    job = cluster.start(function, setup._replace(hosting="embedded"), *args, config=config, rank_config=rank_config)
    job.daemons, job.data_ports = daemons, data_ports
    return job

"""How long rank tables take to load."""

import json
import time

import hcomm

RANKS_PER_SERVER = 8
TARGET_S = 5.0  # For 65,536 ranks.


def load_s(version: str, ranks: int) -> float:
    text = json.dumps({"1.0": _by_server, "2.0": _by_rank}[version](ranks), indent=2)
    start_s = time.perf_counter()
    table = hcomm.RankTable.parse(text)
    elapsed_s = time.perf_counter() - start_s
    if table.size != ranks:
        raise AssertionError(f"{table} should have {ranks} ranks")
    return elapsed_s


def _address(network: int, rank: int) -> str:
    return f"127.{network}.{rank >> 8}.{rank & 255}"


def _by_server(ranks: int) -> dict:
    servers: dict[int, list[dict]] = {}
    for rank in range(ranks):
        server, device = divmod(rank, RANKS_PER_SERVER)
        entry = {"rank_id": str(rank), "device_id": str(device), "device_ip": _address(1, rank)}
        servers.setdefault(server, []).append(entry)
    listed = [{"server_id": _address(0, server), "device": devices} for server, devices in servers.items()]
    return {"version": "1.0", "status": "completed", "server_list": listed}


def _by_rank(ranks: int) -> dict:
    def level(layer: int, instance: str, rank: int, planes: int) -> dict:
        addresses = [
            {"addr_type": "IPV4", "addr": _address(2 * layer + plane, rank), "ports": ["0/1", "0/2"], "plane_id": plane}
            for plane in range(planes)
        ]
        return {"net_layer": layer, "net_instance_id": instance, "rank_addr_list": addresses}

    listed = [
        {
            "rank_id": rank,
            "local_id": rank % RANKS_PER_SERVER,
            "device_id": rank % RANKS_PER_SERVER,
            "control_plane": {"addr_type": "IPV4", "addr": _address(9, rank), "listen_port": 16666},
            "level_list": [level(0, f"server-{rank // RANKS_PER_SERVER}", rank, 1), level(1, "hall", rank, 2)],
        }
        for rank in range(ranks)
    ]
    return {"version": "2.0", "rank_count": ranks, "rank_list": listed}

"""A trainer broadcasts its weights to inference actors on Ray. One is killed and another joins, while it trains.

pip install ray torch
python examples/ray_weight_sync.py
"""

import copy
import hashlib
import threading

import ray
import torch

import hcomm

FEATURES, BATCH, PAUSE_S = 16, 32, 0.05


def make_model():
    layers = torch.nn.Linear(FEATURES, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    return torch.nn.Sequential(*layers)


def describe(step, model):
    data = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return f"step {step}, weights {hashlib.sha256(data).hexdigest()[:16]}"


def broadcast_weights(comm, model, step=None, is_last=None):
    """The trainer is rank 0. The others get its weights in place, and its `step` and `is_last` as the result."""
    for tensor in model.state_dict().values():
        comm.broadcast(tensor)
    return comm.broadcast_object((step, is_last))


@ray.remote(max_concurrency=2)  # One thread trains, and the other answers the driver.
class Trainer:
    def __init__(self):
        config = hcomm.Config(listen=f"{ray.util.get_node_ip_address()}:0")  # So that other nodes can reach it.
        self.comm = hcomm.comm_init_root_info(1, hcomm.get_root_info(config), 0, config)
        self.root_info = str(self.comm.root_info)
        self.model, self.step, self.actor_counts = make_model(), 0, [0]
        self.stopping = threading.Event()

    def get_root_info(self):
        return self.root_info

    def stop(self):
        self.stopping.set()

    def train(self):
        optimizer, is_last = torch.optim.SGD(self.model.parameters(), lr=0.01), False
        while not is_last:
            is_last = self.stopping.wait(PAUSE_S)  # The pause stands in for a larger model's step.
            x = torch.randn(BATCH, FEATURES)
            optimizer.zero_grad()
            (self.model(x) - x.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            self.step += 1
            self.publish(is_last)
        self.comm.destroy()
        return describe(self.step, self.model), self.actor_counts

    def publish(self, is_last):
        while True:
            if self.actor_counts[-1] != self.comm.size - 1:
                self.actor_counts.append(self.comm.size - 1)
            try:
                broadcast_weights(self.comm, self.model, self.step, is_last)
                if not is_last:
                    self.comm = self.comm.grow()  # It admits the actors that are waiting, if any are.
                return
            except hcomm.PeerLostError as error:
                # With `exclude` it needs no majority. That is safe, since actors never go on without the trainer.
                self.comm = self.comm.shrink(exclude=error.ranks)


@ray.remote(max_concurrency=2)  # One thread receives weights, and the other serves.
class InferenceActor:
    def __init__(self):
        self.latest = 0, make_model().eval()

    def predict(self, x):
        step, model = self.latest
        with torch.inference_mode():
            return step, model(x)

    def describe(self):
        return describe(*self.latest)

    def follow(self, root_info):
        """Takes each step's weights, until the last. If the trainer is lost, the actor keeps those that it has."""
        # A broadcast that fails leaves part of a step's weights, so they do not go straight into the served model.
        incoming = make_model().eval()
        comm = hcomm.join(root_info)
        try:
            while True:
                try:
                    step, is_last = broadcast_weights(comm, incoming)
                    self.latest = step, copy.deepcopy(incoming)
                    if is_last:
                        return
                    comm = comm.grow()
                except hcomm.PeerLostError as error:
                    if 0 in error.ranks:
                        raise
                    comm = comm.shrink(exclude=error.ranks)
                    if comm.previous_ranks[0] != 0:  # The trainer was lost too.
                        raise
        finally:
            comm.destroy()


def start_actor(root_info):
    """Gives the actor and its call of `follow`, once it serves the trainer's weights."""
    actor = InferenceActor.remote()
    following = actor.follow.remote(root_info)
    while ray.get(actor.predict.remote(torch.ones(1, FEATURES)))[0] == 0:
        ended, _ = ray.wait([following], timeout=PAUSE_S)
        ray.get(ended)  # It raises if the actor could not join.
    return actor, following


def main():
    ray.init()
    trainer = Trainer.remote()
    root_info = ray.get(trainer.get_root_info.remote())
    training = trainer.train.remote()
    actors = {number: start_actor(root_info) for number in (0, 1)}

    victim, following = actors.pop(0)
    print(f"actor 0 has {ray.get(victim.describe.remote())}")
    ray.kill(victim)
    ray.wait([following])
    print("actor 0 was killed, and actor 2 starts")
    actors[2] = start_actor(root_info)

    trainer.stop.remote()
    description, actor_counts = ray.get(training)
    print(f"the trainer has {description}")
    for number, (actor, following) in actors.items():
        ray.get(following)
        print(f"actor {number} has {ray.get(actor.describe.remote())}")
    print("actors over time:", ", ".join(map(str, actor_counts)))


if __name__ == "__main__":
    main()

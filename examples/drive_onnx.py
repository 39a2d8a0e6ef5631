"""Drive a Gymnasium environment from an exported file alone. It needs no quickstudy and no JAX.

quickstudy export runs/pendulum pendulum.onnx
python examples/drive_onnx.py pendulum.onnx Pendulum-v1 --env-args '{"g": 3.7}'
"""

import argparse
import json

import gymnasium as gym
import numpy as np
import onnxruntime


class OnnxController:
    """Call `act` for each observation, and `observe` after each step."""

    def __init__(self, file, seed=0):
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["quickstudy"])
        self.rng = np.random.default_rng(seed)
        self.reset()

    def reset(self):
        """Forget all that was observed. Call it for a new task, and not for a new episode."""
        port = self.about["inputs"].get("memory")
        self.memory, self.reward, self.first = port and np.zeros(port["shape"]), 0.0, True

    def act(self, observation, **others):
        """`others` are `action_mask` and `present`, for a file that has those inputs."""
        values = {"memory": self.memory, "reward": self.reward, "first": self.first, **others}
        values["observation"] = observation
        if "noise" in self.about["inputs"] and "noise" not in values:
            values["noise"] = self.rng.random(self.about["inputs"]["noise"]["shape"])
        feed = {}
        for name, port in self.about["inputs"].items():
            value = values
            for key in port["path"]:  # such as ["observation", "desired_goal"]
                value = value[key]
            feed[name] = np.asarray(value, port["dtype"])

        actions = {}
        # Among them are `ok`, and for belief `estimate`, `estimate_std` and `unfamiliar`.
        self.outputs = dict(zip(self.about["outputs"], self.session.run(None, feed), strict=True))
        for name, port in self.about["outputs"].items():
            if port["path"][0] == "action":
                actions[port["path"][-1]] = self.outputs[name][()]  # a Discrete one as a number
        self.memory = self.outputs.get("next_memory")
        self.reward, self.first = 0.0, self.first and not self.outputs["ok"]
        return actions if "agents" in self.about else actions["action"]

    def observe(self, reward, done):
        self.reward, self.first = self.reward + float(reward), self.first or bool(done)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("env", help="anything that gymnasium.make takes")
    parser.add_argument("--env-args", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--episodes", type=int, default=3)
    arguments = parser.parse_args()

    controller = OnnxController(arguments.file)
    horizon = controller.about["horizon"]
    env = gym.make(arguments.env, max_episode_steps=horizon, **arguments.env_args)
    for episode in range(arguments.episodes):
        observation, info = env.reset(seed=episode)
        total, done = 0.0, False
        while not done:
            action = controller.act(observation, action_mask=info.get("action_mask"))
            observation, reward, terminated, truncated, info = env.step(action)
            total, done = total + reward, terminated or truncated
            controller.observe(reward, done)
        print(f"episode {episode + 1}: return {total:.2f}")
    env.close()


if __name__ == "__main__":
    main()

"""Run a model over a whole dataset on Ray, on this machine or on the cluster that RAY_ADDRESS names.

The dataset is a Parquet file or folder with a column for each of the model's inputs.

pip install ".[ray]"
python examples/batch_on_ray.py model.onnx rows.parquet results/
"""

import argparse

import ray.data

from clika_core.ray import infer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file, or hf://ORG/REPO/PATH.onnx")
    parser.add_argument("rows")
    parser.add_argument("results", help="a folder for the rows with the model's outputs added")
    parser.add_argument("--cpus", type=int, default=1, help="for each actor")
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    args = parser.parse_args()

    rows = ray.data.read_parquet(args.rows)
    infer(rows, args.model, batch_size=256, num_cpus=args.cpus, num_gpus=args.gpus).write_parquet(args.results)


if __name__ == "__main__":
    main()

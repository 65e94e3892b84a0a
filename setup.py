from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="paddle-sft",
    description="Packed, token-exact fine-tuning of language models on PaddlePaddle",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["paddle_sft", "paddle_sft.*"]), "paddle_sft.configs"],
    package_dir={"paddle_sft.configs": "configs"},
    package_data={
        "paddle_sft": ["py.typed", "kernels/cpu/*", "reports/templates/*", "sample/*"],
        "paddle_sft.configs": ["*/*.yaml"],
    },
    entry_points={"console_scripts": ["paddle-sft = paddle_sft.commands.main:run_and_exit"]},
    install_requires=[
        "paddlenlp==3.0.0b4",
        # PaddleNLP does not import without these four, and its own metadata does not say so.
        "aistudio-sdk==0.2.6",
        "pip",
        "pyarrow<22",
        "setuptools",
        "filelock>=3.11",
        "gguf>=0.19",
        "huggingface_hub>=0.30",
        "jinja2>=3.1.6",
        "langdetect>=1.0.9",
        "ml_dtypes",
        "nltk>=3.9",
        "numpy",
        "openpyxl>=3.1",
        "platformdirs",
        "protobuf",
        "pydantic>=2.7",
        "pyyaml",
        "regex",
        "sacrebleu>=2.4",
        "safetensors>=0.6",
        "scipy",
        # 0.2.3 needs protobuf 7 and does not say so, and SwanLab needs protobuf 6.
        "sentencepiece<0.2.3",
        "tokenizers",
        "tqdm",
        "xxhash",
    ],
    extras_require={
        # Both wheels own the `paddle` package, so neither can be a plain dependency.
        "cpu": ["paddlepaddle>=3.3.1,<3.4"],
        "gpu": ["paddlepaddle-gpu>=3.3.1,<3.4"],
        "modelscope": ["modelscope>=1.40"],
        "swanlab": ["swanlab>=0.10.7"],
        "tensorboard": ["tensorboardX"],
        "wandb": ["wandb"],
        "test": [
            "import-linter",
            "modelscope>=1.40",
            "mypy",
            "psutil",
            "pytest",
            "pytest-xdist",
            "rouge-score",
            "ruff",
            "swanlab>=0.10.7",
            "tensorboardX",
            "types-PyYAML",
            "wandb",
        ],
        # What the tests compare against. The package itself never imports these.
        "reference": ["compressed-tensors", "loguru", "peft>=0.17", "torch", "transformers>=4.51"],
    },
)

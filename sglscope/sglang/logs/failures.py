"""The table of known failures: how each is recognised, what it means, and what to do about it.

A sign matches only fixed words and numbers, because what it matches is shown even where an error could hold
a prompt. Any other context belongs in a lookahead. The first row whose sign is found wins.
"""

import re
from collections.abc import Iterable
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple


class Weight(IntEnum):
    """One failure makes many errors. The heaviest is taken for its cause, and of equals the first."""

    VAGUE = 0  # It only says that something has failed.
    SYMPTOM = 1  # It usually follows from the failure of another process.
    SURVIVED = 2  # An unknown error that did not end its process.
    INDIRECT = 3  # It says how the server failed, but often another error says why.
    UNKNOWN = 4  # An unknown error that ended its process.
    SPECIFIC = 5


class Known(NamedTuple):
    """One kind of failure. A text that is a dict has one version for each stage or named number."""

    code: str
    sign: str | None  # None for a failure that is inferred from the course of a log.
    cause: str | dict[str, str]
    remedy: str | dict[str, str]
    weight: Weight = Weight.SPECIFIC
    stands_alone: bool = False  # Whether the sign also counts in a line that belongs to no traceback.
    only_at_start: bool = False  # While a server serves, the same words are about something else.
    is_hang: bool = False
    is_refusal: bool = False  # The server turns one request away, and is none the worse for it.


_SIZE = r"\d{1,9}(?:\.\d{1,3})? [KMG]iB"
_PROCESS = r"Subprocess (?:scheduler|detokenizer)(?:_\d{1,4})? \(pid=\d{1,9}\) crashed with "
_ENDED = rf"(?:(?:{_PROCESS})?exit code:?|terminated with)"
_NETWORK = (
    "On several nodes, start each with the same --nnodes and --dist-init-addr and its own --node-rank, check "
    "that they reach that address, and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the right interface."
)
_ISOLATE = (
    "To find the kernel, run it again with CUDA_LAUNCH_BLOCKING=1 and --disable-decode-cuda-graph. Then try "
    "another --attention-backend or release. --crash-dump-folder saves the requests for a replay."
)
_PRECOMPILE = (
    "Compile DeepGEMM's kernels beforehand: run “python -m sglang.compile_deep_gemm” with the server's "
    "flags, and keep ~/.cache on a volume."
)
_FIND_RANK = "Check the GPUs and links of every rank, since the one that logs this may only have waited."
_HOST_MEMORY = (
    "Look for the kill with “dmesg -T”, or for OOMKilled in “kubectl describe pod”. If it is there, raise "
    "the memory limit of the container or host."
)
# What to look at when a start stops in a stage without an error.
_STUCK = {
    "compiling": f"Give it more time: compiling can take 20 minutes. {_PRECOMPILE}",
    "arguments": "In this stage SGLang fetches the tokenizer and starts its processes. Check access to the "
    "model, or set HF_HUB_OFFLINE=1 if it is cached. On several nodes, check that the others have started.",
    "process-group": f"It waits for the other ranks. {_NETWORK} NCCL_DEBUG=INFO shows how far NCCL gets. "
    "On one node, try NCCL_P2P_DISABLE=1.",
    "weights": "Check the speed of the disk or the download, and that the host has memory to spare. A "
    "startup probe has to allow for the whole of this stage.",
    "kv-pool": "The ranks wait here until all have loaded their weights. Read the logs of the other nodes.",
    "graphs": f"Lower --cuda-graph-max-bs-decode to capture fewer graphs, or try "
    f"--disable-custom-all-reduce if it stands still. {_PRECOMPILE}",
    "listening": "Check --host and --port, and that the host has the memory for any hierarchical cache.",
    "warm-up": "It waits for the answer to its own first request. Unset HTTP_PROXY and http_proxy, or add "
    "the server's host to NO_PROXY. On several nodes, read the logs of the others.",
}
# The optional features, by the files and functions of their code, with the flags that turn them on.
_FEATURES = {
    "kv-events": (r"kv_events", "It failed in the KV events. Check the JSON of --kv-events-config."),
    "lora": (r"/lora/", "It failed in the code for LoRA. Check --lora-paths and the other LoRA flags."),
    "speculation": (
        r"speculative",
        "It failed in speculative decoding. Check --speculative-algorithm and its draft model, or launch "
        "without them.",
    ),
    "host-cache": (
        r"hicache|hiradix|pool_host",
        "It failed in the hierarchical cache. Check its flags, or drop --enable-hierarchical-cache.",
    ),
    "grammar": (r"/constrained/", "It failed in constrained decoding. Try another --grammar-backend."),
    "template": (
        r"template_manager|jinja",
        "It failed in a template. Correct --chat-template, or leave it out to use the model's own.",
    ),
    "tokenizer": (
        r"get_tokenizer|tokenization_",
        "It failed in the tokenizer. Check its files, --tokenizer-path and --tokenizer-mode.",
    ),
    "tls": (r"ssl", "It failed to set up TLS. Check --ssl-certfile, --ssl-keyfile and the key's password."),
    "logging": (
        r"logging/config|configure_logger",
        "It failed to set up logging. Check --log-level and the file of SGLANG_LOGGING_CONFIG_PATH.",
    ),
    "metrics": (
        r"prometheus_(?:client|multiproc)",
        "It failed in the metrics. Check that PROMETHEUS_MULTIPROC_DIR is a writable folder, and the flags "
        "that go with --enable-metrics.",
    ),
    "quantization": (
        r"/quantization/(?!unquant)",
        "It failed in the code for quantization. Check that --quantization and --kv-cache-dtype fit the "
        "checkpoint and this device, or leave them out.",
    ),
    "attention": (
        r"/attention/(?!torch_native)|attention_backend|attention_registry",
        "It failed in the attention backend. Choose an --attention-backend that this device supports.",
    ),
    "torch-compile": (r"_dynamo|_inductor", "It failed in torch.compile. Leave out --enable-torch-compile."),
    "environment": (r"/environ\.py", "Correct the SGLANG_ environment variable that the message is about."),
}
_FEATURE_SIGNS = {name: re.compile(sign) for name, (sign, _) in _FEATURES.items()}

KNOWN = (
    # The command line.
    Known(
        "not-installed",
        r"No module named '?sglang(?=\.launch_server|'|$)|sglang: (?:command )?not found",
        "SGLang is not installed in this environment.",
        "Activate the environment that has SGLang, or install it there.",
        only_at_start=True,
    ),
    Known(
        "removed-setting",
        r"was removed in SGLang \d{1,2}\.\d{1,2}",
        "The launch uses a flag or a variable that this release has removed.",
        "Replace it as the message says. “sglscope scan” finds all such uses in a launch script.",
        only_at_start=True,
    ),
    Known(
        "unknown-flag",
        r"unrecognized arguments|ambiguous option",
        "The launch has an argument that this release does not know.",
        "Correct or remove it. If an earlier release took it, “sglscope scan” names its replacement.",
        only_at_start=True,
    ),
    Known(
        "missing-flag",
        r"the following arguments are required",
        "The launch lacks a required flag.",
        "Add the flag that the message names. In a script, look for an empty variable or a lost backslash.",
        only_at_start=True,
    ),
    Known(
        "bad-value",
        r"argument(?= --?[a-z][^ ]*: )",
        "A flag has a value that it does not take.",
        "Give it one of the values that the message or “sglang serve --help” lists.",
        only_at_start=True,
    ),
    Known(
        "context-too-long",
        r"greater than the derived context_length \((?P<most>\d{1,9})\)",
        "The context length is longer than the model's own, which is {most} tokens.",
        "Set --context-length to {most} or less. If the model's RoPE scaling is set up for more, set "
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1.",
        only_at_start=True,
    ),
    Known(
        "request-too-long",
        r"(?:exceeds the maximum allowed length \(|is longer than the model's context length \("
        r"|maximum context length (?:is|of) )(?P<most>\d{1,9}) tokens\)?",
        "It refuses requests as too long, because it takes at most {most} tokens.",
        "The limit follows from the smaller of the context length and the KV pool. Raise --context-length, "
        "or enlarge the pool with --max-total-tokens or --mem-fraction-static. If the limit is as intended, "
        "have clients send less, or set --allow-auto-truncate.",
        stands_alone=True,
        is_refusal=True,
    ),
    # Memory.
    Known(
        "no-room-for-pool",
        r"Loaded weights leave no GPU memory for the KV cache"
        r"(?=(?:.*?Raise --mem-fraction-static above (?P<least>0\.\d{1,6}))?)"
        r"|Not enough memory(?=\. Please try to increase)",
        "No memory was left for the KV pool once the weights were loaded.",
        {
            "least": "Raise --mem-fraction-static above {least}; only the share above that goes to the pool. "
            "If that leaves too little, raise --tp-size or use a quantized model.",
            "": "Raise --mem-fraction-static. If it is already above 0.9, raise --tp-size or use a quantized "
            "model.",
        },
    ),
    Known(
        "no-room-for-states",
        r"Not enough GPU memory for hybrid|state cache is too small to serve any requests",
        "No memory was left for the states of the model's Mamba or linear-attention layers.",
        "Raise --mem-fraction-static or --mamba-full-memory-ratio, or lower --max-running-requests.",
    ),
    Known(
        "pool-too-small",
        r"Memory pool size is too small|No prompt fits|max_running_request is zero",
        "The KV pool, the context or the cap on requests is too small for even one request.",
        "Raise --max-total-tokens, --context-length or --max-running-requests, whichever was set too low. "
        "If none was set, raise --mem-fraction-static.",
    ),
    Known(
        "gpu-occupied",
        r"The memory capacity is unbalanced|CUDA-capable device\(s\) is/are busy or unavailable",
        "Another process is using some of the GPUs.",
        "Find it with nvidia-smi and end it; it is often left from an earlier server. Or choose other GPUs "
        "with CUDA_VISIBLE_DEVICES.",
    ),
    Known(
        "pool-overrun",
        r"(?:Prefill|Decode) out of memory|Out of memory(?=\. Try to lower your batch)"
        r"|alloc_req_slots runs out of memory",
        "The scheduler admitted more than its KV pool could hold.",
        "Raise --schedule-conservativeness, or lower --max-running-requests or --chunked-prefill-size. "
        "SGLang should retract requests instead, so also try a newer release.",
    ),
    Known(
        "pool-leak",
        r"memory leak detected",
        "The scheduler found that memory of its KV pool was never freed, and stopped.",
        "This is a bug in SGLang. Try a newer release, or run without speculation, the hierarchical cache "
        "or sessions to find which of them leaks.",
    ),
    Known(
        "host-cache-too-large",
        r"Not enough host memory",
        "The host has too little memory for the hierarchical cache, which every rank allocates for itself.",
        "Lower --hicache-size or --hicache-ratio.",
    ),
    Known(
        "kernel-too-large",
        r"out of resource: shared memory",
        "A Triton kernel needs more shared memory than this GPU has.",
        "Try another --attention-backend or --moe-runner-backend, or tune the MoE kernels for this GPU.",
    ),
    Known(
        "out-of-memory",
        rf"(?:CUDA|HIP|NPU|XPU|MUSA) (?:error: )?out of memory(?:\. Tried to allocate {_SIZE})?"
        r"|Cuda failure 2? ?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED|HSA_STATUS_ERROR_OUT_OF_RESOURCES"
        r"|hipErrorOutOfMemory|DefaultCPUAllocator: can't allocate memory|OutOfMemoryError(?!: \w+ out of)",
        {
            "process-group": "The device was out of memory before any weights were loaded.",
            "weights": "It ran out of memory because the weights do not fit on the device.",
            "kv-pool": "It ran out of memory for a KV pool of this size.",
            "graphs": "It ran out of memory because the KV pool leaves too little for the graphs.",
            "": "It ran out of memory because the KV pool leaves too little for a batch's activations.",
        },
        {
            "process-group": "Find what else uses the GPUs with nvidia-smi, and end it.",
            "weights": "Raise --tp-size or --pp-size to spread them over more GPUs, use a quantized model, "
            "or set --cpu-offload-gb. Also check that nothing else uses the GPUs.",
            "kv-pool": "Lower --mem-fraction-static or --max-total-tokens.",
            "graphs": "Lower --cuda-graph-max-bs-decode or --mem-fraction-static.",
            "": "Lower --mem-fraction-static, or --chunked-prefill-size if it failed in a prefill.",
        },
        stands_alone=True,
    ),
    Known(
        "shared-memory-full",
        r"Error while (?:creating|attaching to) shared memory segment|Bus error"
        r"|unable to (?:write to|allocate shared memory)(?= file </torch|\(shm\))",
        "The shared memory in /dev/shm is probably too small.",
        "Give the container more: --shm-size 32g or --ipc=host in Docker, or in Kubernetes an emptyDir with "
        "medium Memory at /dev/shm.",
        stands_alone=True,
    ),
    Known(
        "host-out-of-memory",
        r"Cannot allocate memory|std::bad_alloc|\bMemoryError",
        "The host ran out of memory.",
        "Raise the memory limit of the container or host. While weights load, every rank needs some.",
    ),
    # The host.
    Known(
        "disk-full",
        r"No space left on device|Disk quota exceeded",
        "A disk is full.",
        "Free space where the model, ~/.cache, /tmp and /dev/shm are, or move the cache with HF_HOME.",
    ),
    Known(
        "too-many-files",
        r"Too many open files",
        "The server reached its limit of open files.",
        "Raise it with “ulimit -n 65535”, or with LimitNOFILE or --ulimit nofile where it is launched.",
        stands_alone=True,
    ),
    Known(
        "socket-path-too-long",
        r"AF_UNIX path too long|sizeof\(sockaddr_un\.sun_path\)",
        "The path of a local socket is too long. SGLang makes its sockets in the folder for temporary files.",
        "Set TMPDIR to a short path, such as /tmp.",
        only_at_start=True,
    ),
    Known(
        "no-temporary-folder",
        r"No usable temporary directory|Read-only file system",
        "The server cannot write its temporary files or caches.",
        "Mount a writable volume at the path in the message, or point TMPDIR, HOME and HF_HOME at one.",
        only_at_start=True,
    ),
    Known(
        "port-in-use",
        r"attempting to bind on address(?= \('[^']*', (?P<port>\d{1,5})[^)]*\): (?:\[\w+ 98\] )?address al)",
        "Port {port} is already in use.",
        "Choose another --port, or end the process that has it: “ss -ltnp” names it.",
        stands_alone=True,
    ),
    Known(
        "inner-port-in-use",
        r"[Aa]ddress already in use|EADDRINUSE|is already in use|is not available(?= in \d+ seconds)",
        "A port that the server needs is already in use.",
        {
            "kv-events": "Give --kv-events-config other endpoints, or end the process that has the port.",
            "": "End what is left of an earlier server. Two servers on one host need different values of "
            "--port, --nccl-port, --dist-init-addr and --disaggregation-bootstrap-port.",
        },
        only_at_start=True,
    ),
    Known(
        "bad-address",
        r"[Cc]annot assign requested address|could not bind on any address|Cannot resolve host"
        r"|Name or service not known(?!.*huggingface)|port must be 0-65535|invalid port number"
        r"|attempting to bind on address",
        "The server cannot listen on the address that it was given.",
        "Set --host to an address of this machine, such as 0.0.0.0, and --port to a free one from 1024 to "
        "65535. Check any --dist-init-addr too.",
        only_at_start=True,
    ),
    # The model's files.
    Known(
        "bad-adapter",
        r"Failed to load LoRA adapter",
        "A LoRA adapter could not be loaded.",
        "Check that each of --lora-paths is a folder or a repository with an adapter for this model, and "
        "that --max-lora-rank and --lora-target-modules allow for it.",
        only_at_start=True,
    ),
    Known(
        "model-gated",
        r"GatedRepoError|gated repo|40[13] Client Error",
        "The model's repository is gated or private, or does not exist.",
        "Check the name in --model-path, accept the model's terms, and set HF_TOKEN for the server.",
        only_at_start=True,
    ),
    Known(
        "hub-unreachable",
        r"couldn't connect to(?= 'http)|LocalEntryNotFoundError|OfflineModeIsEnabled"
        r"|outgoing traffic has been disabled|429 Client Error",
        "The model is neither a local folder nor in the cache, and it could not be downloaded.",
        "Check the spelling of --model-path. Give the server access to the hub, with HF_HUB_OFFLINE unset, "
        "or download the model and give its folder.",
        only_at_start=True,
    ),
    Known(
        "model-not-found",
        r"Repo id must|is not a local folder and is not a valid model|RepositoryNotFoundError"
        r"|RevisionNotFoundError|Incorrect path_or_model_id",
        "There is no model at that path or of that name.",
        "Correct --model-path, or any other path that the message names. In a container, check that the "
        "folder is mounted.",
        only_at_start=True,
    ),
    Known(
        "needs-remote-code",
        r"trust_remote_code=True|--trust-remote-code|contains custom code",
        "The model comes with code of its own, which SGLang may not run.",
        "If you trust the model's publisher, add --trust-remote-code.",
        only_at_start=True,
    ),
    Known(
        "model-config-not-json",
        r"is not a valid JSON file",
        "One of the model's files is not valid JSON.",
        "Correct the file that the message names; “python -m json.tool FILE” shows where. If nobody edited "
        "it, download it again.",
        only_at_start=True,
    ),
    Known(
        "bad-model-config",
        r"Should have a `model_type` key|Unrecognized model in"
        r"|does not appear to have a file named config\.json",
        "The model's config.json is missing or damaged.",
        "Point --model-path at the folder that holds config.json, or download that file again.",
        only_at_start=True,
    ),
    Known(
        "unsupported-model",
        r"are not supported for now|has no SG[Ll]ang implementation|Cannot find model module"
        r"|does not recognize this architecture|failed to be inspected",
        "This release of SGLang or of Transformers does not know the model's architecture.",
        "Upgrade SGLang and Transformers, or check “architectures” in config.json. An earlier line that "
        "begins with 'Ignore import error' may name a package that the model needs.",
        only_at_start=True,
    ),
    Known(
        "weights-missing",
        r"Cannot find any model weights|No model weights found|shard file\(s\) missing"
        r"|Could not find checkpoint files|No such file or directory(?=.*\.safetensors)",
        "Some or all of the model's weight files are missing.",
        "Finish the download into the folder of --model-path, and check that --load-format fits the files.",
        only_at_start=True,
    ),
    Known(
        "weights-damaged",
        r"Error while deserializing header|SafetensorError|PytorchStreamReader failed|invalid load key"
        r"|UnpicklingError",
        "A weight file is damaged or cut short.",
        "Download the weights again. After a git clone, run “git lfs pull”.",
        only_at_start=True,
    ),
    Known(
        "bad-tokenizer",
        r"Can't load tokenizer|Failed to load the tokenizer|Couldn't instantiate the backend tokenizer"
        r"|did not match any variant of untagged enum",
        "The tokenizer's files are missing or cannot be read.",
        "Download them again, or name a folder that has them with --tokenizer-path.",
        only_at_start=True,
    ),
    Known(
        "bad-template",
        r"is not a built-in template name|unrecognized format of (?:chat|completion) template",
        "The template is neither a built-in one nor a file that SGLang can read.",
        "Correct --chat-template or --completion-template, or leave it out to use the model's own.",
        only_at_start=True,
    ),
    Known(
        "quantization-misaligned",
        r"not divisible by weight quantization block|not aligned with the quantized weight shape",
        "Split over this many GPUs, a layer's size is no multiple of the quantization's block.",
        "Lower --tp-size. For a mixture of experts, set --ep-size or --moe-dense-tp-size 1 instead.",
    ),
    Known(
        "quantization-mismatch",
        r"does not match the quantization method|Unknown quantization method|Cannot find the config file for"
        r"|is not supported for quantization method|quantization is currently not supported",
        "The quantization that was asked for does not fit this checkpoint or this device.",
        "Leave out --quantization and --dtype, so that SGLang takes them from the checkpoint, or use a "
        "checkpoint in a format that the device supports.",
        only_at_start=True,
    ),
    Known(
        "uneven-split",
        r"\d{1,9} is not divisible by \d{1,9}|% (?:attn_)?tp_size == 0"
        r"|tp_size must be divisible by number of nodes",
        "The model's heads or layers cannot be divided evenly among the ranks, or the ranks among the nodes.",
        "Choose a --tp-size that divides the number of attention heads, and is a multiple of --nnodes.",
        only_at_start=True,
    ),
    Known(
        "weights-mismatch",
        r"Attempted to load weight|size mismatch for|exceeds dimension size(?=(?s:.*)\bin load_weights)"
        r"|(?:KeyError|AssertionError)(?=(?s:.*)\bin load_weights)",
        "The checkpoint's tensors do not match the model that its config describes.",
        "Check that config.json belongs to these weights, and remove any --json-model-override-args or "
        "--quantization. A new kind of checkpoint may need a newer SGLang.",
        only_at_start=True,
    ),
    # Drivers and packages.
    Known(
        "no-device",
        r"No (?:CUDA|HIP) GPUs are available|Found no NVIDIA driver|no CUDA-capable device is detected"
        r"|Torch not compiled with CUDA enabled|No accelerator|libcuda\.so\.1: cannot open"
        r"|has no attribute '_(?:cuda|xpu)_(?:setDevice|getDeviceCount)'",
        "PyTorch finds no GPU, or was built without support for it.",
        "Check that nvidia-smi works where the server runs, that the container is given GPUs, and "
        "CUDA_VISIBLE_DEVICES. Check that PyTorch is a build for this --device. Without a GPU, drop any "
        "flag that needs one, such as --enable-hierarchical-cache.",
    ),
    Known(
        "too-few-devices",
        r"invalid device ordinal|Duplicate GPU detected",
        "The server has more ranks than it can see GPUs.",
        "Lower --tp-size, --dp-size or --base-gpu-id, or add GPUs to CUDA_VISIBLE_DEVICES.",
        stands_alone=True,
    ),
    Known(
        "driver-mismatch",
        r"driver on your system is too old|driver version is insufficient|system not yet initialized"
        r"|unsupported display driver|compiled with an unsupported toolchain|Driver/library version mismatch",
        "The GPU driver does not fit this build of CUDA, or is not fully up.",
        "Upgrade the driver, or use an image for an older CUDA. On a host with NVSwitch, check that "
        "nvidia-fabricmanager runs.",
        stands_alone=True,
    ),
    Known(
        "unsupported-gpu",
        r"no kernel image is available|invalid device function|is not supported for the current GPU"
        r"|not supported in this architecture|only supports sm\d{2,3} and above",
        "A kernel was not built for this kind of GPU.",
        "Try --attention-backend triton and an unquantized model, or install the build for this GPU.",
        stands_alone=True,
    ),
    Known(
        "no-peer-access",
        r"peer access is not supported",
        "These GPUs cannot reach each other's memory.",
        "Add --enable-p2p-check or --disable-custom-all-reduce.",
        stands_alone=True,
    ),
    Known(
        "compiler-failed",
        r"[Nn]inja build failed|ninja: build stopped|Error building extension|Could not find nvcc"
        r"|nvcc(?: fatal|: not found)|CUDA_HOME(?= environment variable is not set)|Failed to find C compiler"
        r"|Python\.h: No such file|NVCC compilation failed|No such file or directory: '(?:ninja|nvcc)'",
        "A kernel could not be compiled.",
        "Install ninja, a C++ compiler, Python's headers and the CUDA toolkit of PyTorch's version, and set "
        "CUDA_HOME. Then empty the kernel caches in ~/.cache.",
    ),
    Known(
        "package-too-old",
        r"minimum required version|is less than the minimum",
        "A package that this launch needs is missing or too old.",
        "Install the version that the message names. If it is only needed for a backend that you chose, as "
        "flashinfer is for --attention-backend, choose another.",
    ),
    Known(
        "package-mismatch",
        r"undefined symbol|cannot open shared object file"
        r"|cannot import name|GLIBC(?:XX)?_[\d.]{1,9}' not found|Could not load any common_ops library",
        "The installed packages or libraries do not fit each other.",
        "Install SGLang into a new environment with the versions that it pins, or use its image. Install "
        "any system library that the message names.",
    ),
    Known(
        "package-missing",
        r"No module named|[Pp]lease install",
        "A Python package that this launch needs is not installed.",
        "Install the package that the message names, or drop the flag that needs it.",
    ),
    Known(
        "permission-denied",
        r"\[Errno (?:13\] Permission denied|30\] Read-only file system)",
        "The server may not read or write a file that it needs.",
        "Give its user access to the path in the message, or set HOME and HF_HOME to a writable folder.",
    ),
    # Devices.
    Known(
        "hardware-fault",
        r"uncorrectable (?:ECC|NVLink) error|fallen off the bus|GPU is lost|GPU Hang",
        "A GPU or a link between GPUs has a hardware fault.",
        "Take the node out of service. “dmesg -T | grep -i xid” and “nvidia-smi -q” name the GPU.",
        stands_alone=True,
    ),
    Known(
        "bad-probabilities",
        r"probability tensor contains either|NaN in the logits|NaN detected",
        "The model produced NaN or infinite values.",
        "Try --dtype bfloat16, and run without a quantized KV cache. Check the weights' checksums.",
        stands_alone=True,
    ),
    Known(
        "device-assert",
        r"device-side assert triggered",
        "A kernel was given an index out of range, such as a token id or a position that the model lacks.",
        f"Check --context-length, and any token ids that clients send. {_ISOLATE}",
        stands_alone=True,
    ),
    Known(
        "kernel-fault",
        r"an illegal (?:memory access|instruction)|unspecified launch failure|misaligned address"
        r"|CUBLAS_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)|CUDA_ERROR_(?:ILLEGAL_ADDRESS|LAUNCH_FAILED)",
        "A GPU kernel crashed. CUDA reports that late, so the traceback may name another call.",
        f"{_ISOLATE} If it is always the same GPU, look for Xid errors in dmesg.",
        stands_alone=True,
    ),
    Known(
        "rocm-fault",
        r"HSA_STATUS_ERROR(?:_EXCEPTION|_MEMORY_APERTURE_VIOLATION|_MEMORY_FAULT|_ILLEGAL_INSTRUCTION)?"
        r"|Memory access fault by GPU|HIP error",
        "A kernel raised a hardware exception or a memory fault on an AMD GPU.",
        "To find the kernel, run it again with AMD_SERIALIZE_KERNEL=3 and --disable-decode-cuda-graph. Then "
        "try another --attention-backend or quantization. If it is always the same GPU, look in dmesg.",
        stands_alone=True,
    ),
    Known(
        "npu-fault",
        r"NPU function error(?=(?:.*?error code is (?P<status>\d{1,9}))?)|AICORE error|aicore exception"
        r"|ACL stream synchronize failed|The Inner error is reported as above",
        {
            "status": "An operator or a task failed on an Ascend NPU, with error code {status}.",
            "": "An operator or a task failed on an Ascend NPU.",
        },
        "Read the device's own log in ~/ascend/log, and check it with “npu-smi info”. To find the operator, "
        "run it again with ASCEND_LAUNCH_BLOCKING=1. Check that CANN and torch_npu fit each other.",
        stands_alone=True,
    ),
    Known(
        "graph-capture-failed",
        r"Capture (?:prefill )?(?:cuda|CUDA|CPU|npu) graph failed|not permitted when stream is capturing",
        "A graph could not be captured.",
        "Lower --cuda-graph-max-bs-decode, or leave out --enable-torch-compile. --disable-decode-cuda-graph "
        "avoids the capture, but makes decoding much slower.",
        Weight.UNKNOWN,
    ),
    Known(
        "bad-json",
        r"JSONDecodeError|Expecting (?:value|property name)|is not parseable",
        "A flag or a file that has to be JSON is not.",
        "Check the quoting of flags such as --json-model-override-args and --kv-events-config, and the "
        "model's JSON files.",
        Weight.UNKNOWN,
        only_at_start=True,
    ),
    Known(
        "token-out-of-range",
        r"(?<=IndexError: )index out of range in self",
        "The model was given a token id that its vocabulary does not have.",
        "Check that the tokenizer belongs to this model: leave out --tokenizer-path, and compare vocab_size "
        "in config.json with the tokenizer's. Then check any token ids that clients send.",
    ),
    Known(
        "file-missing",
        r"\[Errno (?:2\] No such file or directory|20\] Not a directory|21\] Is a directory)",
        "A file or folder that the launch needs is not there.",
        "Correct the path in the flag or variable that names it. In a container, check that it is mounted.",
        Weight.UNKNOWN,
        only_at_start=True,
    ),
    # Ranks that wait for each other.
    Known(
        "bad-interface",
        r"Unable to find (?:address|interface) for|Bootstrap ?: no socket interface found",
        "This machine has no network interface of the name that the ranks were told to use.",
        "Correct or unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. “ip -brief address” lists the names.",
        stands_alone=True,
    ),
    Known(
        "rendezvous-failed",
        r"waiting for clients|client socket has (?:timed out|failed to connect)|connectFullMesh failed"
        r"|DistStoreError",
        "The ranks could not all reach each other to form their process group.",
        f"{_NETWORK} If a node is only slow to start, raise --dist-timeout.",
        Weight.INDIRECT,
        only_at_start=True,
    ),
    Known(
        "rank-still-loading",
        r"could finish the model loading, but there are other ranks",
        "Some ranks had loaded their weights and gave up waiting for the others.",
        "Read the logs of the other nodes. If they were only slow, put the weights on a faster disk.",
        Weight.INDIRECT,
    ),
    Known(
        "collective-timeout",
        r"Watchdog caught collective operation timeout(?=(?:.*?Timeout\(ms\)=(?P<waited_ms>\d{1,9}))?)"
        r"|Timed out waiting \d{1,9}ms for (?:recv|send) operation",
        {
            "waited_ms": "An NCCL collective timed out after {after}, because some rank never joined it.",
            "": "A collective of NCCL or gloo timed out, because some rank never joined it.",
        },
        f"{_FIND_RANK} Read the other nodes' logs for an earlier error.",
        Weight.INDIRECT,
        stands_alone=True,
        is_hang=True,
    ),
    Known(
        "deepep-timeout",
        r"DeepEP (?:error: (?:CPU recv )?timeout|timeout check failed)",
        "DeepEP timed out while it exchanged tokens between the experts' ranks.",
        f"Another rank has failed or was compiling, or RDMA between the nodes is down. {_PRECOMPILE}",
        Weight.INDIRECT,
        stands_alone=True,
    ),
    Known(
        "collective-failed",
        r"[NHR]CCL error|nccl(?:System|Internal|Remote|UnhandledCuda)Error|ncclInvalidUsage",
        "The library that connects the ranks has failed.",
        {
            "process-group": f"Run it again with NCCL_DEBUG=INFO, which names the cause. In a container, "
            f"check the size of /dev/shm. {_NETWORK}",
            "": "Read the other nodes' logs for an earlier error. Otherwise check the links between the "
            "GPUs, and run it again with NCCL_DEBUG=WARN.",
        },
        Weight.INDIRECT,
    ),
    Known(
        "watchdog",
        r"[Ww]atchdog timeout(?= \(self\.watchdog_timeout=(?P<waited_s>\d{1,9})(?![\d.]*, self\.soft=True))",
        "The watchdog ended the server, since a scheduler took no step for {waited_s} s.",
        {
            "compiling": f"Raise --watchdog-timeout. {_PRECOMPILE}",
            "": f"{_FIND_RANK} If one step can really take so long, raise --watchdog-timeout.",
        },
        Weight.INDIRECT,
        stands_alone=True,
        is_hang=True,
    ),
    Known(
        "transfer-failed",
        r"(?:Prefill|Decode) (?:transfer|bootstrap) failed",
        "KV transfers between prefill and decode failed.",
        "Check that the other side is up, and the network and --disaggregation-ib-device between them.",
        Weight.SYMPTOM,
        stands_alone=True,
    ),
    # How a process ended.
    Known(
        "killed",
        rf"{_ENDED} -9\b|\bKilled(?= *$| +\S*(?:python|sglang))",
        "A process was killed by SIGKILL, as the kernel does when the host runs out of memory.",
        _HOST_MEMORY,
        Weight.INDIRECT,
        stands_alone=True,
    ),
    Known(
        "signalled",
        rf"{_ENDED} -(?:1|2|15)\b",
        "One of the server's processes was told to end by a signal from outside, and the others were not.",
        "Find what sent it, such as a script, a closed terminal or earlyoom. To stop SGLang, send SIGTERM "
        "only to its main process.",
        Weight.INDIRECT,
        stands_alone=True,
    ),
    Known(
        "illegal-instruction",
        rf"Illegal instruction|{_ENDED} -4\b",
        "A library uses an instruction that this CPU lacks.",
        "Install builds for this CPU, or run it on one with AVX-512 or AMX.",
        Weight.INDIRECT,
        stands_alone=True,
    ),
    Known(
        "segfault",
        rf"Segmentation fault|{_ENDED} -11\b",
        "A process crashed in native code, with a segmentation fault.",
        "Check that PyTorch, SGLang's kernels and the driver fit each other, and try another "
        "--attention-backend. “ulimit -c unlimited” keeps a core file for a bug report.",
        Weight.INDIRECT,
        stands_alone=True,
    ),
    Known(
        "warm-up-failed",
        r"Initialization failed\. warmup error",
        "The server's own warm-up request failed, so it ended itself.",
        "If the request timed out or never arrived, unset HTTP_PROXY and http_proxy or add the server's host "
        "to NO_PROXY, and raise SGLANG_WARMUP_TIMEOUT. With --skip-server-warmup it stays up for you to try "
        "a request.",
        Weight.INDIRECT,
        stands_alone=True,
    ),
    Known(
        "peer-gone",
        r"Connection (?:closed|reset) by peer|\bEOFError|Broken pipe|died during initialization",
        "A process lost its connection to another, which had probably failed first.",
        f"Read the logs of the other nodes at that time. If none has an error, a process was killed. "
        f"{_HOST_MEMORY}",
        Weight.SYMPTOM,
    ),
    Known(
        "process-ended",
        r"(?:crashed with exit code|terminated with) -?\d{1,4}|Fatal Python error(?:: Aborted)?"
        r"|terminate called|Aborted(?= +\(core dumped)|Received sigquit from a child|SIGQUIT received",
        "One of the server's processes ended, and logged no reason.",
        f"Check that the log has standard error as well as standard output, and read the other nodes' logs. "
        f"{_HOST_MEMORY}",
        Weight.VAGUE,
        stands_alone=True,
    ),
    # These have no sign.
    Known(
        "unknown",
        None,
        "",
        {
            **{name: advice for name, (_, advice) in _FEATURES.items()},
            "arguments": "Correct the flag, the file or the environment variable that the message is about.",
            "process-group": f"Check that this --device is there and works. {_NETWORK}",
            "weights": "Check that the checkpoint is complete, and that this release supports its "
            "architecture and quantization on this device.",
            "kv-pool": "Check --kv-cache-dtype, --page-size and --attention-backend against the model.",
            "graphs": "Try another --attention-backend. --disable-decode-cuda-graph shows whether only the "
            "graphs are at fault.",
            "listening": "Check the flags for HTTP, TLS, parsers, caches and KV events.",
            "warm-up": "The model failed on its first request. Try another --attention-backend, and run it "
            "without speculation or quantization to find which of them fails.",
            "": "Restart it, and search SGLang's issues for the message at that line. If it comes again, "
            "--crash-dump-folder saves the requests that set it off.",
        },
        Weight.UNKNOWN,
    ),
    Known(
        "start-unfinished", None, "Its log ends there with no error, so it is slow, stuck or killed.", _STUCK
    ),
    Known("start-abandoned", None, "It logged no error, and was launched again {after} later.", _STUCK),
    Known("start-stopped", None, "It was told to stop {after} later, by a person or a failed probe.", _STUCK),
    Known("soft-watchdog", None, "The soft watchdog found no step for {waited_s} s.", "", is_hang=True),
    Known("health-check-failed", None, "Its own health check got no answer.", "", is_hang=True),
    Known(
        "no-output",
        None,
        "Its scheduler runs batches, but its health checks fail because nothing comes from the detokenizer.",
        "Take the stack of the sglang::detokenizer process with py-spy, then restart the server. "
        "If the log shows chunk after chunk of one long prompt instead, that prompt is the cause.",
    ),
    Known("no-batch", None, "{requests} requests arrived, and no batch followed them.", "", is_hang=True),
    Known(
        "compiling", None, "It is compiling kernels, and is not hung.", f"Do not restart it. {_PRECOMPILE}"
    ),
    Known("restart-loop", None, "", f"{_HOST_MEMORY} If not, look for a failing liveness probe."),
)
BY_CODE = {known.code: known for known in KNOWN}


class Recognised(NamedTuple):
    known: Known
    phrase: str
    numbers: dict[str, str]


@cache
def _signs() -> list[tuple[Known, re.Pattern[str]]]:
    return [(known, re.compile(known.sign, re.ASCII | re.MULTILINE)) for known in KNOWN if known.sign]


@lru_cache(256)
def recognise(text: str, is_alone: bool = False) -> Recognised:
    """`is_alone` says that the text is a line which belongs to no traceback and ends no process."""
    for known, sign in _signs():
        if (known.stands_alone or not is_alone) and (found := sign.search(text)):
            return Recognised(
                known, found[0], {name: each for name, each in found.groupdict().items() if each}
            )
    return Recognised(BY_CODE["unknown"], "", {})


def feature_in(places: Iterable[str]) -> str | None:
    """The first optional feature whose code a traceback enters. Give each frame's file and function."""
    found = (name for place in places for name, sign in _FEATURE_SIGNS.items() if sign.search(place))
    return next(found, None)

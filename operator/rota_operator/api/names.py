"""The names that rota puts on Kubernetes objects. It imports nothing, so anything may import it."""

GROUP = "rota.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
PREFIX = f"{GROUP}/"

JOB_LABEL = f"{PREFIX}job"
JOB_UID_LABEL = f"{PREFIX}job-uid"
ATTEMPT_LABEL = f"{PREFIX}attempt"
RANK_LABEL = f"{PREFIX}rank"
PROBE_LABEL = f"{PREFIX}probe"

NODE_ANNOTATION = f"{PREFIX}node"
"""The node that a worker is pinned to."""
GPU_TYPE_ANNOTATION = f"{PREFIX}gpu-type"
SPEED_ANNOTATION = f"{PREFIX}steps-per-second"
"""The whole job's expected speed, where it is known."""
GPUS_ANNOTATION = f"{PREFIX}gpus"
"""The GPUs of a worker that gets them through a ResourceClaim."""
DEVICE_ANNOTATION = f"{PREFIX}device"
"""rota's name for the GPU that a worker shares."""
MEMBERSHIP_ANNOTATION = f"{PREFIX}membership"
"""Who trains with whom, in an attempt that resizes live."""
CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"
"""Set to the training container, unless the template names another."""

GPU_RESOURCE = "nvidia.com/gpu"
DRA_DRIVER = "gpu.nvidia.com"
"""Also the name of its DeviceClass for whole GPUs."""
CLAIM_IN_POD = "rota-gpus"
MASTER_PORT = 29500
PROGRESS_PORT = 9464

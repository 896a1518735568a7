"""Knows which series of the DCGM exporter and the node exporter show the health of the hardware."""

from typing import Literal, NamedTuple


class Sensor(NamedTuple):
    """A family that shows a fault by moving in one direction.

    A `level` has moved if it differs from its earlier level by `least`. A `count` has moved if it has grown,
    and a `code` if it has taken a new value other than zero.
    """

    what: str
    kind: Literal["level", "count", "code"]
    unit: str = ""  # A count has one only if it is not a count of events.
    least: float = 0  # It is negative if a fall is the bad sign.
    scale: float = 1  # From the exporter's unit to `unit`.


SENSORS = {
    "DCGM_FI_DEV_XID_ERRORS": Sensor("XID error", "code"),
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": Sensor("uncorrectable ECC errors", "count"),
    "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS": Sensor(
        "memory rows remapped after uncorrectable errors", "count"
    ),
    "DCGM_FI_DEV_SM_CLOCK": Sensor("SM clock", "level", "MHz", -150),
    "DCGM_FI_DEV_MEM_CLOCK": Sensor("memory clock", "level", "MHz", -150),
    "DCGM_FI_DEV_GPU_TEMP": Sensor("temperature", "level", "°C", 10),
    "DCGM_FI_DEV_MEMORY_TEMP": Sensor("memory temperature", "level", "°C", 10),
    "DCGM_FI_DEV_THERMAL_VIOLATION": Sensor("thermal throttling", "count", "µs"),
    "DCGM_FI_DEV_POWER_VIOLATION": Sensor("power throttling", "count", "µs"),
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": Sensor("PCIe retries", "count"),
    "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": Sensor("NVLink flow-control CRC errors", "count"),
    "DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": Sensor("NVLink data CRC errors", "count"),
    "DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL": Sensor("NVLink retries", "count"),
    "DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL": Sensor("NVLink recovery errors", "count"),
    "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL": Sensor("corrected ECC errors", "count"),
    "node_vmstat_oom_kill": Sensor("processes killed for lack of memory", "count"),
    "node_edac_uncorrectable_errors_total": Sensor("uncorrectable host memory errors", "count"),
    "node_infiniband_link_downed_total": Sensor("InfiniBand link failures", "count"),
    "node_cpu_package_throttles_total": Sensor("CPU throttling", "count"),
    "node_cpu_scaling_frequency_hertz": Sensor("CPU clock", "level", "MHz", -800, 1e-6),
    "node_hwmon_temp_celsius": Sensor("temperature", "level", "°C", 15),
    "node_load1": Sensor("load average", "level", "", 4),
}
# These labels tell which part of a machine a series is about.
PART_LABELS = ("gpu", "cpu", "package", "chip", "sensor", "controller", "device", "port")

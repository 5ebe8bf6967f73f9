from tests.helpers import DEVICES

collect_ignore_glob = [] if "metal" in DEVICES else ["test_*.py"]

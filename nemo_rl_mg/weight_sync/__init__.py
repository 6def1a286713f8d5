"""Everything about getting a version of the policy into the engines. Start at `manager`."""

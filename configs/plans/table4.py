# The paper's Table IV: images a second in the tests of Table I. With the same --out, nothing is trained again.
_base_ = ["table1.py"]

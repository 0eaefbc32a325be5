import numpy as np

from sb3_ndqn.logged.tables.coding import Coding


def test_the_same_columns_of_categories_in_another_order_are_put_back():
    own = Coding([], {"plan": ["basic", "gold"], "region": ["north", "south"]}, [0, 1])
    other = own._replace(categories=dict(reversed(own.categories.items())))
    assert own.features_from(other, np.float32([[0, 1]])).tolist() == [[1, 0]]

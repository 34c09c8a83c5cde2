from django.test import TestCase

from orders.models import Order
from queued.django import queue
from queued.testing import drain


class LabelTests(TestCase):
    def test_an_order_gets_its_label(self):
        self.client.post("/orders", {"item": "kettle"})
        drain(queue)
        self.assertTrue(Order.objects.get().label.endswith(".pdf"))

    def test_a_refused_order_leaves_no_task(self):
        self.client.post("/orders", {"item": "anvil"})
        self.assertEqual(queue.count(), 0)

from unittest import mock

from django.test import TestCase

import queued.testing
from orders.models import Order
from orders.services import print_label


class LabelTests(TestCase):
    def test_an_order_gets_its_label(self):
        with mock.patch("orders.views.queue.add", return_value=1) as add:
            self.client.post("/orders", {"item": "kettle"})
        model, payload = add.call_args.args
        queued.testing.run(print_label, payload)

        self.assertEqual(model, "orders.label")
        self.assertEqual(Order.objects.get().label, f"labels/{payload['order']}.pdf")

from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_GET, require_POST

from orders.models import Order
from queued.django import queue

IN_STOCK = {"kettle", "teapot"}


@csrf_exempt  # so that curl can place an order
@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(item=request.POST.get("item", ""))
    task_id = queue.add("orders.label", {"order": order.pk}, run_category=f"order:{order.pk}")
    if order.item not in IN_STOCK:
        transaction.set_rollback(True)  # undoes the order and the task
        return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.pk, "task": task_id}, status=202)


@require_GET
def show_order(request, order_id):
    order = get_object_or_404(Order, pk=order_id)
    return JsonResponse({"item": order.item, "label": order.label})

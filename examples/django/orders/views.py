from django.db import connection, transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_GET, require_POST
from mysite.queue_client import queue

from orders.models import Order

IN_STOCK = {"kettle", "teapot"}


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(item=request.POST.get("item", ""))
    task_id = queue.add(
        "orders.label", {"order": order.pk}, run_category=f"order:{order.pk}", connection=connection
    )
    if order.item not in IN_STOCK:
        transaction.set_rollback(True)  # undoes the order and the task
        return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.pk, "task": task_id}, status=202)


@require_GET
def show_order(request, order_id):
    order = get_object_or_404(Order, pk=order_id)
    return JsonResponse({"item": order.item, "label": order.label})

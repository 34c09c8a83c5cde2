import django
from django.contrib.auth import get_user_model, login
from django.http import JsonResponse

from queued.django import async_queue


def sign_in(request, name):
    login(request, get_user_model().objects.create_superuser(name))
    return JsonResponse({})


async def order(request, item):
    return JsonResponse({"task": await async_queue.add("create", {"item": item}, delay="1h")})


if django.VERSION >= (6,):
    from django.tasks import task

    @task
    def declared_in_a_view():
        return "found"

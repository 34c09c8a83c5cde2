"""Mounts the dashboard: `path("queue/", include("queued.django.urls"))`."""

from django.urls import path, re_path

from queued.django.dashboard import dashboard

app_name = "queued"
urlpatterns = [
    path("", dashboard, name="dashboard"),
    re_path(r"^(?P<page>.+)$", dashboard, name="page"),
]

from django.urls import include, path
from shop import views

urlpatterns = [
    path("ops/queue/", include("queued.django.urls")),
    path("sign-in/<name>", views.sign_in),
    path("order/<item>", views.order),
]

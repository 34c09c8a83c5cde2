from django.contrib import admin
from django.urls import include, path
from orders import views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("queue/", include("queued.django.urls")),
    path("orders", views.place_order),
    path("orders/<int:order_id>", views.show_order),
]

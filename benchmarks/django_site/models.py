"""The row that the scenario `django-orm` writes."""

from django.db import models


class Entry(models.Model):
    id = models.BigAutoField(primary_key=True)
    number = models.IntegerField()

"""Declares the model that carries the dashboard's permission."""

from django.db import migrations, models


class Migration(migrations.Migration):
    """Changes no table."""

    initial = True
    operations = (
        migrations.CreateModel(
            name="Dashboard",
            fields=[("id", models.BigAutoField(primary_key=True, serialize=False))],
            options={
                "managed": False,
                "base_manager_name": "objects",
                "default_permissions": (),
                "permissions": (("use_dashboard", "Can see and change tasks in the dashboard"),),
            },
        ),
    )

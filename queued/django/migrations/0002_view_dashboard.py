"""Declares the permission to look at the dashboard without changing anything."""

from django.db import migrations


class Migration(migrations.Migration):
    """Changes no table."""

    dependencies = (("queued", "0001_initial"),)
    operations = (
        migrations.AlterModelOptions(
            name="Dashboard",
            options={
                "managed": False,
                "base_manager_name": "objects",
                "default_permissions": (),
                "permissions": (
                    ("use_dashboard", "Can see and change tasks in the dashboard"),
                    ("view_dashboard", "Can see tasks in the dashboard"),
                ),
            },
        ),
    )

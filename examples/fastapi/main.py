"""A shop's API: an order and the task for its invoice are stored together, or not at all."""

import os
from contextlib import asynccontextmanager
from decimal import Decimal
from pathlib import Path

from fastapi import FastAPI, HTTPException
from fastapi.responses import FileResponse
from invoices import Invoice
from pydantic import BaseModel
from sqlalchemy import Text, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from queued import AsyncQueue, TaskFailed, TaskNotFound, WaitTimeout

FOLDER = Path(__file__).parent
DRIVERS = {
    "sqlite": "sqlite+aiosqlite",
    "postgresql": "postgresql+asyncpg",
    "mysql": "mysql+asyncmy",
}
CREDIT_LIMIT = 1000

url = make_url(os.environ.get("DATABASE_URL", f"sqlite:///{FOLDER / 'shop.db'}"))
engine = create_async_engine(url.set(drivername=DRIVERS[url.get_backend_name()]))
Session = async_sessionmaker(engine, expire_on_commit=False)
queue = AsyncQueue.from_config(FOLDER / "queued.toml")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(Text)


class NewOrder(BaseModel):
    email: str
    total: Decimal


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield
    await queue.close()
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def place_order(new: NewOrder):
    async with Session.begin() as session:
        order = Order(email=new.email)
        session.add(order)
        await session.flush()
        task_id = await queue.add(
            "shop.invoice",
            Invoice(order=order.id, email=new.email, total=new.total),
            run_category=f"order:{order.id}",
            connection=session,
        )
        if new.total > CREDIT_LIMIT:
            raise HTTPException(402, "payment declined")  # rolls back the order and the task
    return {"order": order.id, "task": task_id}


@app.get("/invoices/{task_id}")
async def get_invoice(task_id: int):
    try:
        return await queue.wait(task_id, timeout=20)
    except TaskNotFound:
        raise HTTPException(404, "no such invoice") from None
    except TaskFailed:
        raise HTTPException(502, "the invoice could not be sent") from None
    except WaitTimeout:
        raise HTTPException(504, "the invoice is not ready yet") from None


@app.get("/")
async def export_page():
    return FileResponse(FOLDER / "export.html")


@app.post("/exports", status_code=202)
async def start_export():
    return {"task": await queue.add("shop.export", run_category="exports")}


@app.get("/exports/{task_id}")
async def follow_export(task_id: int, after: int = 0):
    try:
        details = await queue.details(task_id)
    except TaskNotFound:
        raise HTTPException(404, "no such export") from None
    task = details.task
    if task.model != "shop.export":
        raise HTTPException(404, "no such export")
    state = {"status": task.status, "final": task.final, "result": task.result}
    return state | {"progress": details.progress, "lines": await queue.logs(task_id, after)}

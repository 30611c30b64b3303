"""The playground, at `/`."""

from fastapi import APIRouter

router = APIRouter()
